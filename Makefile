BIN := .venv/bin
# Tests start hundreds of processes, which must not each compile their modules.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest
IN_CI := not long and not gpu
# More than CI has cores, because many tests wait for a server or for the agent's next window.
WORKERS ?= 5
# The two newest releases, and one more than a year older.
TORCH_RELEASES := 2.16.0 2.15.0 2.6.0

.PHONY: demo test lint chaos test-long test-torch bench lab lab-gpu lab-kernels lab-stops lab-waste lab-healthy docs setup
.PHONY: crds lock gpu-bundle gpu-check gpu-rehearsal
.PHONY: test-fast test-untimed test-timed test-cluster demo-cluster stop-cluster setup-cluster

demo: ## Show a slowed job being diagnosed on this machine
	@scripts/setup demo
	@if [ "$$(id -u)" = 0 ] && PYTHONPATH=rigs:tests $(BIN)/python -m virtual_gpu.wheel 2>/dev/null; \
	then $(BIN)/gpusleuth demo --only cpu && PYTHONPATH=rigs:tests $(BIN)/python -m virtual_gpu.demo; \
	else $(BIN)/gpusleuth demo; fi

test: ## Everything that CI runs
	$(MAKE) --no-print-directory --jobs=2 lint test-untimed
	$(MAKE) --no-print-directory test-timed

test-untimed: setup
	$(PYTEST) -m '(untimed or not ebpf) and $(IN_CI)' -n $(WORKERS) --dist loadfile

# These compare what probes measure with a process's own clocks, so they run one at a time.
test-timed: setup
	$(PYTEST) -m 'ebpf and not untimed and $(IN_CI)'

test-fast: ## The tests that need no root, server, compiler or PyTorch
	@scripts/setup test-fast
	GPUSLEUTH_TEST_FAST=1 $(PYTEST) -m 'not ebpf and not pytorch and $(IN_CI)' -n auto --dist worksteal -rfE

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-long: setup ## The suites that are too slow for CI; they need an idle machine
	$(PYTEST) -m 'long and not real_cluster'

chaos: setup ## The promises under faults, then a soak of MINUTES (60); it needs root
	$(PYTEST) -m long -s tests/live/test_never_harming_the_job.py tests/live/test_process_churn.py
	$(PYTEST) -m long tests/agent/test_hostile_pods.py
	$(PYTEST) -m long tests/controller tests/cluster tests/chaos
	GRPC_VERBOSITY=NONE PYTHONPATH=rigs:tests $(BIN)/python -m chaos --minutes $(or $(MINUTES),60)

test-torch: setup ## The PyTorch tests on other releases, each a download of several GB
	set -e; for release in $(TORCH_RELEASES); do \
		environment=$(CURDIR)/.cache/torch-$$release; \
		$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $$environment; \
		$(BIN)/uv pip install --quiet --python $$environment numpy torch==$$release; \
		GPUSLEUTH_TEST_PYTHON=$$environment/bin/python $(PYTEST) -m 'pytorch and not long'; \
	done
	$(PYTEST) -m 'long or not long' tests/collectors/test_process_groups.py

test-cluster: setup-cluster ## The image and the chart on real kubelets, in two QEMU guests
	$(PYTEST) -m real_cluster -s -v tests/real_cluster

demo-cluster: setup-cluster ## Leave that cluster up, with a monitored job, to explore
	PYTHONPATH=rigs:tests $(BIN)/python -m real_cluster start

stop-cluster: ## End the cluster that demo-cluster left up
	PYTHONPATH=rigs:tests $(BIN)/python -m real_cluster stop

setup-cluster: setup
	@scripts/setup-cluster

gpu-bundle: setup ## Pack gpu-check for a machine with only Python 3.12, PyTorch and a GPU
	$(BIN)/python scripts/gpu-bundle

gpu-check: ## Findings, collectors and measurements on a real GPU; it installs and downloads nothing
	@$(or $(PYTHON),$(wildcard $(BIN)/python),python3) scripts/gpu-check $(PART:%=--part=%) $(RESULTS:%=--results=%)

gpu-rehearsal: gpu-bundle ## That bundle on the virtual GPU; PYTHON names a Python 3.12
	PYTHONPATH=rigs:tests $(BIN)/python scripts/gpu-rehearsal $(or $(PYTHON),python3.12) $(PART:%=--part=%)

bench: setup ## Speed and overhead, side by side; it needs an idle machine
	@scripts/setup bench
	set -e; for script in benchmarks/$(or $(ONLY),*).py; do PYTHONPATH=rigs:tests $(BIN)/python $$script; done

lab: setup ## Real faults on real jobs, scored; it needs an idle machine
	PYTHONPATH=rigs:tests $(BIN)/python -m lab

lab-gpu: setup ## NCCL jobs on virtual GPUs, with faults, scored; it needs an idle machine
	set -e; seed=$(or $(SEED),$$(date +%s)); folder=.cache/lab/gpu-$$seed; export PYTHONPATH=rigs:tests; \
		$(BIN)/python -m lab record $$folder --set gpu --seed $$seed --runs 10; \
		$(BIN)/python -m lab score $$folder

lab-kernels: setup ## Blocked and slowed kernels in live jobs on the virtual GPU, scored; it needs root
	PYTHONPATH=rigs:tests $(BIN)/python -m lab.kernels $(SEED:%=--seed=%)

lab-stops: setup ## Jobs that hang or crash for good, and their innocent twins, scored
	PYTHONPATH=rigs:tests $(BIN)/python -m lab.stops .cache/lab/stops-$$(date +%s)

lab-waste: setup ## Jobs that were always slow, and the frameworks that people use
	PYTHONPATH=rigs:tests $(BIN)/python -m lab.waste .cache/lab/waste-$$(date +%s)
	$(PYTEST) -m long tests/lab/test_frameworks.py

lab-healthy: setup ## Three hours of healthy jobs and innocent bursts; it needs an idle machine
	PYTHONPATH=rigs:tests $(BIN)/python -m lab record .cache/lab/healthy --set healthy --runs 18
	PYTHONPATH=rigs:tests $(BIN)/python -m lab score .cache/lab/healthy

docs: setup ## Regenerate docs/signals.md
	$(BIN)/python scripts/signals_page.py > docs/signals.md

crds: ## Copy crds/ into the chart, where Flux would drop a link
	rm -f deploy/helm/gpusleuth/crds/*.yaml
	cp crds/*.yaml deploy/helm/gpusleuth/crds/

lock: setup ## Pin the image's dependencies in requirements/
	scripts/lock

setup:
	@scripts/setup test
