# Figure 2: a classifier of original against translated text, which has no validation set.
method: experiments.classifier:OriginClassifier
labelled_backtranslations: null
validation_files: null
eval_strategy: null
eval_steps: null
load_best_model_at_end: null
all_windows: true
calibration_questions: 0
