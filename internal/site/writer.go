package site

// Writer says which side of a site's links takes the writes now.
type Writer struct {
	Site    Site
	Others  []Site // the sides that follow it, and could take over
	Turns   int64  // counts the switchovers and failovers
	Planned bool   // the last was a switchover, which left nothing behind
}
