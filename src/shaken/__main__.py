from shaken._cli import main

main()
