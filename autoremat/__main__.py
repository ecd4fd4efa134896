from autoremat.cli import main

main()
