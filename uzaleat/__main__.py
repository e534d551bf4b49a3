from uzaleat.cli import main

main()
