# One machine with two GPUs; add --num_processes N for another count. tea-qa picks the precision.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: all
mixed_precision: "no"
use_cpu: false
