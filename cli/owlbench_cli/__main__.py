from owlbench_cli.main import main

main()
