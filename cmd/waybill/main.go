// Waybill moves PostgreSQL data to another site, a cheaper tier or a later
// time, and proves that every row arrived.
package main

import (
	"os"

	"waybill/internal/cli"
)

func main() {
	keepHeapFloor()
	os.Exit(cli.Main(cli.TakeArguments()))
}
