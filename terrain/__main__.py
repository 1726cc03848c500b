from terrain.cli import main

main()
