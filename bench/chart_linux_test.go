package bench

import (
	"fmt"
	"slices"
	"strings"
)

// chart has a group of bars for each row, scaled to the row's fastest contender.
type chart struct {
	contenders []contender
	groups     []barGroup
}

type barGroup struct {
	title, unit string
	values      []float64
}

func (c *chart) add(title, unit string, rounds func(contender) []float64) {
	group := barGroup{title: title, unit: unit}
	for _, each := range c.contenders {
		group.values = append(group.values, median(rounds(each)))
	}
	c.groups = append(c.groups, group)
}

func (c *chart) svg() string {
	const left, width, bar, gap, top = 380, 340, 11, 14, 44
	const (
		opening = `<svg xmlns="http://www.w3.org/2000/svg" width="820" height="%d" font-family="sans-serif" font-size="12">`
		box     = `<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/>`
	)
	var b strings.Builder
	fmt.Fprintf(&b, opening+"\n", top+len(c.groups)*(len(c.contenders)*bar+gap))
	b.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	for i, each := range c.contenders {
		x := 20 + 160*i
		fmt.Fprintf(&b, box, x, 12, 12, 12, each.colour)
		fmt.Fprintf(&b, `<text x="%d" y="23">%s</text>`+"\n", x+18, each.title)
	}
	y := top
	for _, g := range c.groups {
		fmt.Fprintf(&b, `<text x="%d" y="%d" text-anchor="end">%s</text>`+"\n", left-8, y+len(g.values)*bar/2+4, g.title)
		for i, v := range g.values {
			length := int(width * v / slices.Max(g.values))
			fmt.Fprintf(&b, box, left, y, length, bar-1, c.contenders[i].colour)
			fmt.Fprintf(&b, `<text x="%d" y="%d" font-size="10">%s</text>`+"\n", left+length+4, y+bar-2, number(v)+g.unit)
			y += bar
		}
		y += gap
	}
	return b.String() + "</svg>\n"
}
