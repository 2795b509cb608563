# The paper's training setting, on two V100s there. Its other values are the defaults.
# For its translator, which is paid, add --translator google-cloud.
all_windows: true
calibration_questions: 0
