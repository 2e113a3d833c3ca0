version: 1
description: GLM-4-9B-Chat-1M to half of its parameters, then recovery on instructions.
model: THUDM/glm-4-9b-chat-1m
data: databricks/databricks-dolly-15k  # English. The model adds chats of its own, in all of its languages
steps:
  - prune:
      keep: 50%
  - distill:  # from the original. Both steps adapt to the device, down to 16 GB
      seq_len: 1024
      tokens: 20M
