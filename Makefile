# Every target sets up what it needs on Debian 12 or 13, and no more, using sudo where it must.
# scripts/packages says which packages those are.

export PATH := $(HOME)/.cargo/bin:$(PATH):/usr/sbin:/sbin
OUT := target/release
PREFIX ?= /usr/local
VENV := build/venv
PAGE := spin/viewer/page
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
# One more than there are cores, since many tests wait.
WORKERS := $(shell n=$$(nproc); echo $$((n < 4 ? n + 1 : 4)))
# Root writes no caches into the tree.
PYTHON_AS_ROOT := $(SUDO) env "PATH=$(PATH)" PYTHONPATH=. $(VENV)/bin/python -B

.PHONY: all install package image programs criu tools browser demo example eval test lint test-rust test-python test-long fuzz clean
.NOTPARALLEL:

all: programs $(OUT)/criu

programs: tools build/viewer/main.js
	cargo rustc --release -p spin -- -C target-feature=+crt-static
	cargo build --release -p spry -p spin-view

$(PAGE)/node_modules/.package-lock.json: $(PAGE)/package-lock.json | tools
	cd $(PAGE) && npm ci --loglevel=error

build/viewer/main.js: $(PAGE)/node_modules/.package-lock.json $(wildcard $(PAGE)/src/*)
	cd $(PAGE) && npm run --silent build

$(OUT)/criu:
	@scripts/provide-criu $@

build/emulator/kernel: scripts/provide-emulator
	@scripts/provide-emulator

build/debian-13:
	@scripts/provide-debian-13

build/debian-12:
	@scripts/provide-debian-12

# Checks the choice of CRIU again, after a change of kernel for example.
criu:
	@scripts/provide-criu $(OUT)/criu

tools:
	@scripts/install-tools build
	@scripts/install-rust

browser:
	@scripts/install-tools browser

$(VENV)/bin/pip:
	@scripts/install-tools python
	python3 -m venv $(VENV)

# All the Python packages, for the linters and the tests.
$(VENV)/requirements.txt: scripts/requirements.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet -r $<
	@cp $< $@

# The one that the examples need.
$(VENV)/numpy.txt: scripts/requirements.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet -c $< numpy
	@cp $< $@

# It uses sudo only where it cannot write.
install: AS_OWNER = $(if $(shell mkdir -p "$(DESTDIR)$(PREFIX)" 2>/dev/null; test -w "$(DESTDIR)$(PREFIX)" && echo y),,$(SUDO))
install: all
	$(AS_OWNER) packaging/install "$(PREFIX)" "$(DESTDIR)"
	$(AS_OWNER) packaging/link-spin add "$(DESTDIR)$(PREFIX)/bin"

package: all
	packaging/build-deb build

image: programs
	@scripts/install-tools image
	packaging/build-image build/spin-spry-image.tar

demo: all $(VENV)/numpy.txt
	@scripts/install-tools lab example-keyless-nginx
	@$(PYTHON_AS_ROOT) examples/keyless-nginx/demo.py

# For example: make example NAME=redis
example: all $(VENV)/numpy.txt
	@scripts/install-tools lab example-$(NAME)
	@$(PYTHON_AS_ROOT) $(or $(wildcard examples/$(NAME)/demo.py),examples/run.py $(NAME))

# For example: make eval EVAL="--only handshake --quick"
eval: all $(VENV)/bin/pip
	@scripts/install-tools eval
	$(VENV)/bin/pip install --quiet -c scripts/requirements.txt numpy playwright -r eval/requirements.txt
	@$(PYTHON_AS_ROOT) -m eval $(EVAL)

# The programs are built beside the first checks, since neither keeps every core busy.
test: tools build/viewer/main.js
	$(MAKE) programs & $(MAKE) lint test-rust; checks=$$?; wait $$! && exit $$checks
	$(MAKE) test-python

lint: tools $(VENV)/requirements.txt build/viewer/main.js
	cargo fmt --all --check
	$(VENV)/bin/python scripts/structure.py
	cargo clippy --workspace --all-targets --features fuzz/targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --workspace --no-deps --document-private-items
	cd $(PAGE) && npm run --silent lint
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	for demo in examples/*/demo.py; do $(VENV)/bin/mypy $$demo || exit; done

test-rust: tools $(OUT)/criu
	@scripts/install-tools test-rust
	CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="$(SUDO) env SPRY_CRIU=$(abspath $(OUT)/criu)" cargo test --workspace

# For example: make test-python PYTEST="-x -k ed25519"
test-python: all $(VENV)/requirements.txt build/debian-12
	@scripts/install-tools test-python
	cargo build --release -p spry -p spin-view --examples
	@$(PYTHON_AS_ROOT) -m pytest -n $(WORKERS) --dist worksteal $(PYTEST)

test-long: all $(VENV)/requirements.txt build/emulator/kernel build/debian-13
	@scripts/install-tools test-long
	$(VENV)/bin/pip install --quiet -c scripts/requirements.txt kubernetes-validate==1.37.0
	@$(PYTHON_AS_ROOT) -m pytest -m long $(PYTEST)

# For example: make fuzz NAME=policy FUZZ=-max_total_time=600
fuzz: SEEDS_policy := lib/policy/tests/samples
fuzz: SEEDS_summary := policies
fuzz: tools
	@cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
	mkdir -p fuzz/corpus/$(NAME)
	$(if $(filter key_file,$(NAME)),for kind in RSA ED25519; do openssl genpkey -quiet -algorithm $$kind >fuzz/corpus/key_file/$$kind; done)
	cargo fuzz run --sanitizer none --features targets $(NAME) fuzz/corpus/$(NAME) $(SEEDS_$(NAME)) -- $(FUZZ)

clean:
	rm -rf build target $(PAGE)/node_modules
