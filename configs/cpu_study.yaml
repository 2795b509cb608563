# Two CPU cores, 16 GB. A small stand-in for the paper's setting: docs/results.md says how it differs
# and how to make the back-translations. Files are relative to --data_dir.
model_name_or_path: FacebookAI/xlm-roberta-base
translated_files: [ar=xquad/xquad.ar.json, ru=xquad/xquad.ru.json]
backtranslation_file: backtranslated/tydiqa.goldp.en.train.via-es.jsonl
all_windows: true
calibration_questions: 0
num_train_epochs: 1
global_batch_size: 16
learning_rate: 3e-5
