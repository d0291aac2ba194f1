from sentkit.cli.app import main

main()
