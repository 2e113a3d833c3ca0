version: 1
description: InternLM2.5-1.8B from 24 layers to 10, then continued pre-training on raw text.
model: internlm/internlm2_5-1_8b
data: HuggingFaceFW/fineweb-edu:sample-10BT  # English. For Chinese, give a Chinese corpus as well
steps:
  - prune:
      num_hidden_layers: 10
  - finetune:  # all weights in about 20 GB, and adapters in less
      seq_len: 2048
      tokens: 200M
