# Everything is made under build/. `make build` leaves the programs in build/bin.

VENV := build/venv
CARGO := cd vhost && cargo
export PATH := $(CURDIR)/build/bin:$(CURDIR)/$(VENV)/bin:$(PATH)

# The last release, which `make test-release` upgrades from.
RELEASE := dd5b2cc

.PHONY: build deb wheel deps packages images appliance demo lint format bench clean
.PHONY: check test test-all test-slow test-tools test-appliance test-appliance-long test-fabrics
.PHONY: deb-trixie test-stock-host test-spdk test-ceph test-release test-packages
.PHONY: test-full-size soak fuzz
.NOTPARALLEL:

build: deps
	$(CARGO) build --release --locked
	mkdir -p build/bin build/lib
	ln -sf ../cargo/release/libpenstock_fio.so build/lib/
	ln -sf ../cargo/release/penstockd ../cargo/release/penstock-perf ../venv/bin/penstock build/bin/

deps: packages build/cloud-init build/libvhost-user build/fio-headers $(VENV)/.installed

packages:
	scripts/install-deps

build/libvhost-user build/fio-headers:
	scripts/fetch-source $(@F) $@

build/cloud-init:
	scripts/fetch-cloud-init $@

build/qemu-backports:
	scripts/fetch-qemu $@

build/bin/promtool:
	scripts/fetch-promtool $@

$(VENV)/.installed: requirements.lock pyproject.toml
	test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r requirements.lock
	$(VENV)/bin/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

deb: build
	appliance/debian/build-deb

deb-trixie: deps
	scripts/build-deb-for trixie

wheel: build
	PENSTOCK_PROGRAMS=$(CURDIR)/build/cargo/release $(VENV)/bin/hatchling build -t wheel -d build/dist

images: deps
	$(VENV)/bin/python appliance/image/build.py

appliance: deb
	$(VENV)/bin/python appliance/image/build.py "$$(ls -t build/dist/penstock_*.deb | head -n1)" build/appliance

demo: build
	build/bin/penstock demo

# The tiers of tests, which docs/dev/testing.md describes.
check: deps build/bin/promtool
	$(CARGO) build --locked --quiet
	scripts/run-tests check

test: test-tools
	$(if $(PYTEST_ARGS),$(VENV)/bin/pytest $(PYTEST_ARGS),scripts/run-tests test)

test-all: test-slow test-release $(if $(SPDK_DIR),test-spdk)
	FUZZ_SECONDS=20 scripts/fuzz
	@$(if $(SPDK_DIR),true,echo 'The tests against SPDK did not run. Name a built tree with SPDK_DIR=.')

test-slow: test-tools appliance deb-trixie
	scripts/install-deps tests/*/*debian-packages.txt
	scripts/run-tests slow

test-tools: build build/qemu-backports build/bin/promtool
	scripts/install-deps tests/harness/debian-packages.txt

test-appliance: appliance
	$(VENV)/bin/pytest -m 'appliance and not slow' $(PYTEST_ARGS)

test-appliance-long: appliance
	scripts/install-deps tests/appliance/debian-packages.txt
	$(VENV)/bin/pytest tests/appliance -m slow $(PYTEST_ARGS)

test-fabrics: build
	scripts/install-deps tests/appliance/debian-packages.txt
	$(VENV)/bin/pytest tests/appliance -m 'not appliance' $(PYTEST_ARGS)

test-stock-host: deb deb-trixie
	scripts/install-deps tests/stock_host/debian-packages.txt
	$(VENV)/bin/pytest tests/stock_host $(PYTEST_ARGS)

test-full-size: build
	$(VENV)/bin/pytest -s -m full_size $(PYTEST_ARGS)

test-spdk: build
	SPDK_DIR='$(SPDK_DIR)' $(VENV)/bin/pytest -m spdk $(PYTEST_ARGS)

test-ceph: build
	scripts/install-deps tests/target/ceph-debian-packages.txt
	$(VENV)/bin/pytest -m ceph $(PYTEST_ARGS)

test-release: build
	scripts/test-release '$(RELEASE)'

test-packages: build
	scripts/install-deps tests/packages/debian-packages.txt
	$(VENV)/bin/pytest -m install $(PYTEST_ARGS)

soak: export PYTEST_ADDOPTS := --timeout=0
soak: build build/qemu-backports
	cd vhost && PENSTOCK_SIM_CRASHES=100000 cargo test --locked --quiet -p lvol --test simulation -- --nocapture
	cd vhost && PENSTOCK_BALANCE_SEEDS=100 cargo test --locked --quiet -p balance
	PENSTOCK_MOVES=10000 $(VENV)/bin/pytest -s tests/target/test_balance.py -k verified
	scripts/lvol-mutants
	PENSTOCK_CHANGE_ROUNDS=2000 $(VENV)/bin/pytest -s tests/changes
	PENSTOCK_SCSI_ALL=1 $(VENV)/bin/pytest tests/guests/test_scsi_conformance.py
	PENSTOCK_KILL_ROUNDS=200 $(VENV)/bin/pytest tests/target/test_lvol_kill.py
	PENSTOCK_VISITS=10000 $(VENV)/bin/pytest -s tests/target/test_leaks.py
	PENSTOCK_GUEST_ALL=1 PENSTOCK_GUEST_RESTARTS=50 PENSTOCK_GUEST_MIGRATIONS=10 \
		$(VENV)/bin/pytest tests/guests/test_under_load.py
	scripts/migration-mutant

fuzz: deps
	scripts/fuzz

lint: deps
	$(CARGO) fmt --check
	$(CARGO) fmt --check --manifest-path fuzz/Cargo.toml
	$(CARGO) clippy --locked --quiet --all-targets -- -D warnings
	$(CARGO) clippy --quiet --manifest-path fuzz/Cargo.toml --no-default-features -- -D warnings
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/lint-imports --no-logo
	$(VENV)/bin/mypy --strict appliance/build_hook.py appliance/image/build.py appliance/penstock
	grep -rlE '^#!.*\b(ba)?sh\b' .ci appliance/debian appliance/image appliance/penstock/data/host scripts tests/appliance \
		tests/stock_host vm-images | xargs shellcheck

format: deps
	$(CARGO) fmt
	$(CARGO) fmt --manifest-path fuzz/Cargo.toml
	$(VENV)/bin/ruff format

bench: build
	build/bin/penstock bench $(if $(SPDK_DIR),--spdk-dir '$(SPDK_DIR)') \
		$(if $(findstring --only,$(BENCH_ARGS)),,--only '*') $(BENCH_ARGS)

# One baseline for the profile of .ci/run, and one for that of `make build`.
.PHONY: instruction-baseline
instruction-baseline:
	CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16 $(MAKE) instructions
	$(MAKE) instructions

.PHONY: instructions
instructions: build
	$(VENV)/bin/python tests/perf/instruction_baseline.py

clean:
	rm -rf build
