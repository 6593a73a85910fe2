package trust

// Stranger says why a lane must not recover from a source unasked, or "" if that is the link's own.
//
// A physical copy has its original's identity. At the recorded address it is a
// restore, and on a later timeline a promoted standby. Anywhere else it may be
// a staging copy, and the target the only place where newer rows are.
func Stranger(shipped Shipped, known Seat, history History, now Seat) string {
	if shipped.Cluster == "" {
		return "" // nothing was shipped, as when an old source rejoins
	}
	sameCluster := shipped.Cluster == history.Cluster
	sameAddress := len(known.Addresses) == 0 || known.samePlace(now)
	_, descends := history.Ancestors[shipped.Timeline]
	switch {
	case sameCluster && sameAddress:
		return ""
	case known.Identity != now.Identity:
		return "the database at " + now.Addresses[0] + " is not the one that this link has shipped from"
	case sameAddress, sameCluster && descends:
		return ""
	}
	return "the database at " + now.Addresses[0] + " may be only a copy of the link's source, which was at " + known.Addresses[0]
}

// TooMany reports a recovery that would remove so much of a target's rows that a person must decide.
func TooMany(removed, held int64) bool { return removed > 100 && removed > held/2 }
