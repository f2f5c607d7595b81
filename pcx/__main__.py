from pcx.cli.main import main

main()
