from fednpg.cli import main

main()
