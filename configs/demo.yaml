# Two CPU cores, 8 GB, a few minutes. The model-written sample shows that training works, and no more.
dataset: sample
model_name_or_path: FacebookAI/xlm-roberta-base
num_train_epochs: 2
global_batch_size: 16
learning_rate: 5e-5
logging_steps: 10
# Its passages are too short for cropping to pay for these windows.
negative_fraction: 0
