# For the best model from your own data: add --train_file and --target_langs. It needs a GPU.
# Downloads XLM-R large (2.2 GB, MIT), and SQuAD 1.1 and XQuAD (45 MB, CC BY-SA 4.0) to train on first.
method: stt
pretrain_files: [squad, xquad]
crop_fraction: 0.8
dropout: 0
num_train_epochs: 2
