# A small DeepSeek-V3 is pretrained on English text, with its experts spread over four ranks.
# From the repository's root: python -m examples.expert_parallel

# All that paddle_qb adds to the job.
custom_register_path: examples/expert_parallel/register.py
# The usual rate of the job's own bias rule. paddle_qb takes that rule's place, and needs no rate.
moe_router_bias_update_rate: 0.001

use_expert_parallel: true
expert_model_parallel_size: 4
sharding: stage1
split_param: true
amp_master_grad: true

stage: PT
fine_tuning: full
model_name_or_path: runs/expert_parallel/model
continue_training: false  # start from random weights
num_nextn_predict_layers: 0
router_aux_loss_coef: 0.0001

train_dataset_path: runs/expert_parallel/train.jsonl
train_dataset_type: messages
train_dataset_prob: "1.0"
eval_dataset_path: runs/expert_parallel/held_out.jsonl
eval_dataset_type: messages
eval_dataset_prob: "1.0"
use_template: false
packing: true
truncate_packing: true  # so no sequence is padded
max_seq_len: 128

do_train: true
max_steps: 200
per_device_train_batch_size: 4
learning_rate: 3.0e-3
warmup_steps: 10
do_eval: true
evaluation_strategy: steps
eval_steps: 200
per_device_eval_batch_size: 4
logging_steps: 20
save_strategy: "no"
disable_tqdm: true
report_to: none
output_dir: runs/expert_parallel/paddle_qb
overwrite_output_dir: true

compute_type: bf16
fp16_opt_level: O2
_attn_implementation: eager
