package pg

// A switchover's fence changes these two things in the database that it closes.
// So they are no part of a schema: nothing may carry, compare or fingerprint them.
const (
	// FenceSetting is set for the whole database, so that clients with several hosts pass it over.
	FenceSetting = "default_transaction_read_only"

	// FencedFunctionsSQL is a list of the built-in functions that write large objects. PUBLIC loses its right to them.
	FencedFunctionsSQL = `('lo_creat', 'lo_create', 'lo_from_bytea', 'lo_put', 'lowrite', 'lo_truncate', 'lo_truncate64', 'lo_unlink')`
)
