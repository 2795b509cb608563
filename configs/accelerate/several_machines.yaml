# Two machines with eight GPUs each, and one --output_dir that both can reach.
# On each, add --machine_rank R and --main_process_ip with the address of machine 0.
# Set GLOO_SOCKET_IFNAME to the network interface if the host name resolves to loopback.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
gpu_ids: all
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
