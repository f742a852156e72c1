from halfstep.cli.main import main

main()
