// Package layers holds the test of the project's structure, and no code.
//
// Invariant: imports point only down the list of layers, and the packages that
// make decisions do no I/O and read no clock.
package layers
