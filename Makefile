PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
VERSION_CHECK := import sys; sys.version_info < (3, 11) and sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")
# Extra flags, as in: make demo FLAGS="--method stt"
FLAGS ?=
# A trained model, with which `make bench` also measures F1, many passages and calibration.
MODEL :=
# For the paper's tables and figures; docs/training.md explains them.
BASE :=
SEEDS :=
LAUNCHER := python
PIVOTS :=
SECOND_TRANSLATOR :=
ENCODERS :=
LANGS :=
EXPERIMENT = PATH="$(abspath $(BIN)):$$PATH" $(LAUNCHER) -m experiments $@ --base $(BASE) --seeds $(SEEDS)

.DEFAULT_GOAL := help
.PHONY: help install demo test test-gpu lint bench bench-wide bench-gpu
.PHONY: baselines table1 ablations pivots table4 figure1 figure2
# Two timed jobs at once would slow each other.
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  make %-11s %s\n", $$1, $$2}' Makefile

$(INSTALLED): setup.cfg constraints.txt
	@$(PYTHON) -c '$(VERSION_CHECK)'
	$(BIN)/python -c 'import pip; $(VERSION_CHECK)' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

install: $(INSTALLED) ## Make .venv, with the tested versions

demo: $(INSTALLED) ## Train xlm-roberta-base with TEA on the sample, and score it
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no \
		--dynamo_backend no run_tea_qa.py --config demo $(FLAGS)

baselines: $(INSTALLED) ## Table 1's STT, TAG, TST and GRL. All tables and figures take BASE, SEEDS and FLAGS
	$(EXPERIMENT) $(FLAGS)

table1: $(INSTALLED) ## Table 1: the baselines, FILTER and TEA
	$(EXPERIMENT) $(FLAGS)

ablations: $(INSTALLED) ## Table 2: five ablations, beside STT and TEA
	$(EXPERIMENT) $(FLAGS)

pivots: $(INSTALLED) ## Table 3: TEA through each of PIVOTS; with SECOND_TRANSLATOR, Appendix D too
	$(EXPERIMENT) --pivots $(PIVOTS) --second_translator "$(SECOND_TRANSLATOR)" $(FLAGS)

table4: $(INSTALLED) ## Table 4: STT on each of ENCODERS
	$(EXPERIMENT) --encoders $(ENCODERS) $(FLAGS)

figure1: $(INSTALLED) ## Figure 1: training on originals against back-translations, in each of LANGS
	$(EXPERIMENT) --langs $(LANGS) $(FLAGS)

figure2: $(INSTALLED) ## Figure 2: a classifier of translationese, tested in each of LANGS
	$(EXPERIMENT) --langs $(LANGS) $(FLAGS)

test: $(INSTALLED) ## Run the tests; those on real data need TEA_QA_DATA
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(FLAGS)

test-gpu: $(INSTALLED) ## Test the CUDA path against the CPU's, with random weights
	$(BIN)/python -c 'import torch; torch.zeros(1, device="cuda")'
	$(BIN)/python -m pytest tests/gpu $(FLAGS)

lint: $(INSTALLED) ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED) ## Time training, answering, windowing and translation against stock Transformers
	$(BIN)/python -m benchmarks.training --methods stt $(FLAGS)
	$(BIN)/python -m benchmarks.training --methods tea --questions 320 --batch_size 8 $(FLAGS)
	$(BIN)/python -m benchmarks.answering --questions 800 $(if $(MODEL),--model $(MODEL)) $(FLAGS)
	$(if $(MODEL),$(BIN)/python -m benchmarks.passages --model $(MODEL) --precision int8)
	$(BIN)/python -m benchmarks.windowing $(FLAGS)
	$(if $(findstring --random_weights,$(FLAGS)),,$(BIN)/python -m benchmarks.translation)

bench-wide: $(INSTALLED) ## The same on XQuAD's longer windows, and on the large model's shape
	$(BIN)/python -m benchmarks.training --methods stt --corpus xquad --questions 240
	$(BIN)/python -m benchmarks.answering --corpus xquad --questions 300
	$(BIN)/python -m benchmarks.training --methods stt --random_weights large --questions 160 --batch_size 4
	$(BIN)/python -m benchmarks.answering --random_weights large --questions 100

bench-gpu: $(INSTALLED) ## Time training and answering on a GPU, with random weights and synthetic text
	for shape in base large; do \
		flags="--device cuda --corpus synthetic --questions 20000 --random_weights $$shape $(FLAGS)"; \
		$(BIN)/python -m benchmarks.training --batch_size 32 $$flags && \
		$(BIN)/python -m benchmarks.answering $$flags || exit; \
	done
