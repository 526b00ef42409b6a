# examples/from_yaml/paddle_qb.yaml explains every setting.
log_dir: "{output_dir}/paddle_qb"
log_every: 1
