from flexlogit.cli import main

main()
