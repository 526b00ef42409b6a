# As placed.yaml, and each rank may also hold a copy of one busy expert in each layer.
observe: true
place: true
spare: 1
log_dir: "{output_dir}/paddle_qb"
log_every: 1
