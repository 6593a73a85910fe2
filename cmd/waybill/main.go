// Waybill moves PostgreSQL data to another site, a cheaper tier or a later
// time, and proves that every row arrived.
package main

import (
	"os"

	"waybill/internal/cli"
	"waybill/internal/pg"
)

func main() {
	keepHeapFloor()
	status := cli.Main(cli.TakeArguments())
	pg.CloseSpares()
	os.Exit(status)
}
