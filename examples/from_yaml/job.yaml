# A tiny DeepSeek-V3 learns to count. From the repository's root: python -m examples.from_yaml

# All that paddle_qb adds to a job.
custom_register_path: examples/from_yaml/register.py

stage: SFT
fine_tuning: full
model_name_or_path: examples/from_yaml/model
continue_training: false  # start from random weights

train_dataset_path: examples/from_yaml/data.jsonl
train_dataset_type: messages
train_dataset_prob: "1.0"
eval_dataset_path: examples/from_yaml/data.jsonl  # required, even without do_eval
use_template: false
max_seq_len: 64

do_train: true
max_steps: 30
per_device_train_batch_size: 16
learning_rate: 1.0e-3
logging_steps: 5
disable_tqdm: true
report_to: none
output_dir: runs/from_yaml
overwrite_output_dir: true

# What PaddleFormers needs on a CPU.
device: cpu
compute_type: float32
fp16_opt_level: O1
amp_master_grad: false
sharding: ""
_attn_implementation: eager
