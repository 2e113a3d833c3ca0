"""Chooses what does a job's work."""

from paredown.checkpoint.source import Source
from paredown.commands.classifying import ClassifierJob, suits
from paredown.commands.job import Job
from paredown.commands.work import Work
from paredown.options import JobOptions


def job_for(command: str, source: Source, student: Source | None, options: JobOptions) -> Work:
    return (ClassifierJob if suits(source, student, options) else Job)(command, source, student, options)
