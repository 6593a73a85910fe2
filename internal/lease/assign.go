package lease

import (
	"maps"
	"slices"
)

// member is a live node, as it describes itself in etcd.
type member struct {
	Version int      `json:"version"`
	Node    string   `json:"node"`
	Jobs    []string `json:"jobs"` // those that its file has; files differ during a roll-out
}

// plan says which member runs each job.
type plan struct {
	Version int               `json:"version"`
	Owners  map[string]string `json:"owners"` // job -> member id
}

// assign gives each job to one member that can run it. A job stays with its
// owner unless a move evens out the load, so assigning twice changes nothing.
func assign(owners map[string]string, members map[string]member) map[string]string {
	able := map[string][]string{}
	for _, id := range slices.Sorted(maps.Keys(members)) {
		for _, job := range members[id].Jobs {
			able[job] = append(able[job], id)
		}
	}
	jobs := slices.Sorted(maps.Keys(able))
	next, load := map[string]string{}, map[string]int{}
	give := func(job, id string) {
		if old, owned := next[job]; owned {
			load[old]--
		}
		next[job] = id
		load[id]++
	}
	idlest := func(job string) string {
		return slices.MinFunc(able[job], func(a, b string) int { return load[a] - load[b] })
	}

	for _, job := range jobs {
		if slices.Contains(able[job], owners[job]) {
			give(job, owners[job])
		}
	}
	for _, job := range jobs {
		if _, owned := next[job]; !owned {
			give(job, idlest(job))
		}
	}
	for len(jobs) > 0 {
		gain := func(job string) int { return load[next[job]] - load[idlest(job)] }
		job := slices.MaxFunc(jobs, func(a, b string) int { return gain(a) - gain(b) })
		if gain(job) < 2 {
			break
		}
		give(job, idlest(job))
	}
	return next
}
