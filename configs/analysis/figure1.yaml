# Figure 1: one arm, which sees no other language in training or in choosing its checkpoint.
method: zero_shot
labelled_backtranslations: null
validation_files: null
eval_strategy: null
eval_steps: null
load_best_model_at_end: null
