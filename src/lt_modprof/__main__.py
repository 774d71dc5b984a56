from lt_modprof.cli import run

run()
