// Package apply folds a stream's changes and writes them to a target database.
//
// Invariant: writing a Batch leaves the rows that its changes would leave if
// they were applied one by one, and an update or delete that finds no row is
// either reported or stops the commit. It is never passed over in silence.
//
// A Batch folds the changes to each key into one. Where that could give
// another result, the change keeps its place in the table's order. A Writer
// sends a whole batch, COPY included, as one pipeline.
//
// Tables are written independently of one another, which is sound because
// triggers and foreign keys do not fire on a target.
package apply
