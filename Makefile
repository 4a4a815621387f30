# SPDX-License-Identifier: GPL-2.0
# Kbuild reads the file Kbuild; this one is for people.

KDIR ?= /lib/modules/$(shell uname -r)/build
KBUILD = $(MAKE) -C '$(KDIR)' M='$(CURDIR)' CONFIG_RDMA_ROXE=m

.PHONY: modules run test lint bench clean distclean help kdir

modules: kdir ## build roxe.ko on this machine, against KDIR (the running kernel)
	+$(KBUILD) modules

run: ## set everything up, boot a guest and show the driver working
	@ROXE_LISTS=base scripts/vm --timeout 900 python3 tools/testing/bench/demo.py </dev/null

test: ## set everything up, then run lint and every test
	@scripts/test

lint: ## check the format of all code, and run the linters
	@scripts/lint

bench: ## measure roxe beside rxe, siw and TCP; ARGS=--help lists the options
	@ROXE_LISTS='base bench' scripts/vm $(if $(JSON),--share "$$(dirname -- "$$JSON")") \
		python3 tools/testing/bench/bench.py $(if $(JSON),--json="$$JSON") $(ARGS) </dev/null

clean: kdir ## remove what a build on this machine left in the checkout
	+$(KBUILD) clean

distclean: ## remove the cache: the build root, the kernels and their output
	@scripts/setup --remove

help: ## list the targets
	@awk -F':.* ## ' '/^[a-z]+:.* ## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile

kdir:
	@test -f '$(KDIR)/Makefile' || { \
		echo 'roxe: no kernel headers in $(KDIR): install them, set KDIR, or try "make run"' >&2; exit 1; }
