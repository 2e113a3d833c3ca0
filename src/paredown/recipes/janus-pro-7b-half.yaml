version: 1
description: Janus-Pro-7B to under half of its parameters, then distillation of both seeing and drawing.
model: deepseek-ai/Janus-Pro-7B
steps:  # without --data, it draws built-in prompts and answers about its pictures. Captions and chats serve it better
  - prune:
      keep: 45%
  - distill:  # about 30,000 samples. All weights on one GPU of 80 GB, and adapters in less
      tokens: 40M
