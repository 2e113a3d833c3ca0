version: 1
description: Any language model to 75%, then distillation in stages, from easy samples and soft labels to all and sharp.
steps:  # give --model, and --data unless the model is to write its own
  - prune:
      keep: 75%
  - distill:
      easiest: 30%
      temperature: 2
      epochs: 1
  - distill:
      easiest: 60%
      temperature: 1.5
      epochs: 1
  - distill:
      epochs: 1
