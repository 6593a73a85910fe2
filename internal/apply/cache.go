package apply

import (
	"container/list"
	"strconv"
	"sync/atomic"
)

const (
	// cacheCapacity bounds the server's memory: a statement of weight 1 holds some tens of kilobytes.
	cacheCapacity       = 2048
	parametersPerWeight = 32
)

// statementCount keeps names apart when one connection has had several writers.
var statementCount atomic.Uint64

// prepared is a statement that the server knows by name.
type prepared struct {
	shape      shape
	name       string
	parameters []parameter
}

func (p *prepared) weight() int {
	return 1 + len(p.parameters)*max(1, p.shape.rows)/parametersPerWeight
}

// cache prepares statements within the pipeline that first uses them, and
// closes those least recently used.
type cache struct {
	wire    *wire
	byShape map[shape]*list.Element
	recent  list.List // of *prepared, the latest first
	weight  int

	unwanted []string // names to close in the next exchange
	closing  []string // names closed in this one, unless it fails first
}

func (c *cache) get(s shape) *prepared {
	if element := c.byShape[s]; element != nil {
		c.recent.MoveToFront(element)
		return element.Value.(*prepared)
	}
	sql, parameters := s.statement()
	p := &prepared{shape: s, name: "waybill_" + strconv.FormatUint(statementCount.Add(1), 10), parameters: parameters}
	for c.weight += p.weight(); c.weight > cacheCapacity && c.recent.Len() > 0; {
		oldest := c.recent.Remove(c.recent.Back()).(*prepared)
		delete(c.byShape, oldest.shape)
		c.weight -= oldest.weight()
		c.close(oldest.name)
	}
	c.byShape[s] = c.recent.PushFront(p)
	c.wire.parse(p.name, sql)
	return p
}

func (c *cache) close(name string) {
	c.wire.close(name)
	c.closing = append(c.closing, name)
}

// open starts an exchange.
func (c *cache) open() {
	c.closing = c.closing[:0]
	for _, name := range c.unwanted {
		c.close(name)
	}
	c.unwanted = c.unwanted[:0]
}

// forget drops every statement. After a failed exchange it is not known which
// were prepared or closed, and closing one that does not exist is no error.
func (c *cache) forget() {
	c.unwanted = append(c.unwanted, c.closing...)
	c.closing = c.closing[:0]
	for element := c.recent.Front(); element != nil; element = element.Next() {
		c.unwanted = append(c.unwanted, element.Value.(*prepared).name)
	}
	c.recent.Init()
	clear(c.byShape)
	c.weight = 0
}
