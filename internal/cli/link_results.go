package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"waybill/internal/link"
)

// linkResult is what a command did to one link. In JSON, the result's fields
// stand beside the link's name.
type linkResult[T any] struct {
	name   string
	result T
	err    error
}

func (r linkResult[T]) MarshalJSON() ([]byte, error) {
	type heading struct {
		Name  string `json:"name,omitempty"`
		Error string `json:"error,omitempty"`
	}
	if r.err != nil {
		return json.Marshal(heading{r.name, r.err.Error()})
	}
	head, err := json.Marshal(heading{Name: r.name})
	if err != nil {
		return nil, err
	}
	body, err := json.Marshal(r.result)
	switch {
	case err != nil || string(body) == "{}":
		return head, err
	case r.name == "":
		return body, nil
	}
	return fmt.Appendf(nil, "%s,%s", head[:len(head)-1], body[1:]), nil
}

// eachLink acts on links in turn, and prints the results. A link that fails
// does not hold up the rest. T must be a struct or a pointer to one.
func eachLink[T any](ctx context.Context, a *app, specs []link.Spec,
	act func(context.Context, link.Spec) (T, error), describe func(io.Writer, T)) error {
	var results []linkResult[T]
	var failures []error
	for _, spec := range specs {
		result, err := act(ctx, spec)
		results = append(results, linkResult[T]{spec.Name, result, err})
		if err != nil && len(specs) > 1 {
			err = fmt.Errorf("link %s: %w", spec.Name, err)
		}
		failures = append(failures, err)
	}
	return errors.Join(errors.Join(failures...), a.print(map[string][]linkResult[T]{"links": results}, func(w io.Writer) {
		for _, r := range results {
			if r.err != nil {
				continue
			}
			if len(specs) > 1 {
				fmt.Fprintf(w, "Link %s: ", r.name)
			}
			describe(w, r.result)
		}
	}))
}

// eachLinkDone is eachLink for an action whose only result is that it is done.
func eachLinkDone(ctx context.Context, a *app, specs []link.Spec, act func(context.Context, link.Spec) error, message string) error {
	type done struct {
		Done bool `json:"done"`
	}
	return eachLink(ctx, a, specs,
		func(ctx context.Context, spec link.Spec) (done, error) { return done{true}, act(ctx, spec) },
		func(w io.Writer, _ done) { fmt.Fprintln(w, message) })
}

// verdict is a command's error once it has printed its findings. Failing to
// look outranks having found something.
func verdict(err error, found bool) error {
	if err == nil && found {
		return errFound
	}
	return err
}
