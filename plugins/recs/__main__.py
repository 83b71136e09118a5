from recs.cli.commands import main

main()
