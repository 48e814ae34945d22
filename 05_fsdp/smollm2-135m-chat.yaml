# A chat model that a laptop can tune. Add your own conversations: --data chat.jsonl
workload: llm
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8
seq_len: 128  # raise it for longer conversations
batch_size: 2
steps: 20
lr: 2e-3
log_every: 5
eval_every: 20
