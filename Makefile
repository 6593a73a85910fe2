# scripts/setup.sh puts programs in /opt when it may write there, and else in .tools.
export PATH := $(PATH):/usr/sbin:/opt/waybill-tools/bin:$(CURDIR)/.tools/waybill-tools/bin
export WAYBILL_PG_BIN := $(WAYBILL_PG_BIN):$(CURDIR)/.tools/waybill-pg/18/bin

PACKAGES ?= ./...
TESTFLAGS ?=
BENCHFLAGS ?=
FAULTS ?= 500
SEED ?= 0
CONSISTENCY ?= shard

.PHONY: build demo test lint bench chaos dist clean

build:
	CGO_ENABLED=0 go build -o bin/waybill ./cmd/waybill

demo: build
	@scripts/setup.sh postgres
	bin/waybill demo

test:
	@scripts/setup.sh postgres postgres18 test-tools
	@mkdir -p bin && : >bin/tested-versions
	WAYBILL_TEST_RECORD=$(CURDIR)/bin/tested-versions go test -count=1 -timeout=20m $(TESTFLAGS) $(PACKAGES)
	@sort -u bin/tested-versions | sed 's/^/Ran the replication cases from PostgreSQL /'

lint:
	@scripts/setup.sh linter
	golangci-lint run ./...
	go vet ./...
	go test -count=1 ./internal/layers

bench: build
	@scripts/setup.sh postgres postgres18 test-tools
	go run ./bench -waybill bin/waybill $(BENCHFLAGS)

# SEED=0 picks a seed and prints it.
chaos:
	@scripts/setup.sh postgres
	go test -count=1 -timeout=0 -v ./test/chaos -faults=$(FAULTS) -seed=$(SEED) -consistency=$(CONSISTENCY)

dist:
	packaging/dist.sh

clean:
	rm -rf bin dist
