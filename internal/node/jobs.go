package node

import (
	"context"

	"waybill/internal/config"
	"waybill/internal/lifecycle"
	"waybill/internal/link"
	"waybill/internal/pg"
	"waybill/internal/reshard"
	"waybill/internal/timers"
)

// jobsOf lists a file's jobs. Their ids are what nodes agree on in etcd.
func jobsOf(file *config.File, node string) []*runner {
	var jobs []*runner
	for _, spec := range file.Links {
		spec.Node = node
		for _, shard := range spec.From.Shards {
			jobs = append(jobs, newRunner("reader/"+spec.Name+"/"+shard.Name, func(ctx context.Context) error {
				return link.RunReader(ctx, spec, shard.Name)
			}))
		}
	}
	for _, name := range file.SiteNames() {
		if s := file.Sites[name]; len(s.Placements) > 0 && len(s.Shards) > 1 {
			jobs = append(jobs, newRunner("site/"+name, func(ctx context.Context) error { return reshard.Tend(ctx, s) }))
		}
	}
	for _, spec := range file.Groups {
		jobs = append(jobs, newRunner("group/"+spec.Name, func(ctx context.Context) error { return lifecycle.Serve(ctx, spec) }))
	}
	for _, spec := range file.Topics {
		spec.Node = node
		jobs = append(jobs, newRunner("topic/"+spec.Name, func(ctx context.Context) error { return timers.Run(ctx, spec) }))
	}
	return jobs
}

func errNoJobs(file *config.File) error {
	return &pg.UserError{What: file.Path + " has nothing to run", Next: "add a link, a group or a topic"}
}
