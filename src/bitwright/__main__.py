from bitwright.cli.main import main

main()
