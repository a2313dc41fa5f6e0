from tpuchat.cli import main

main()
