package match

import (
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Request is what a Condition looks at.
type Request struct {
	Method string
	Header http.Header
	Query  url.Values
}

// Conditions are those of a rule or a guard, ready for requests.
type Conditions []condition

type condition struct {
	*exposure.Condition
	pattern *regexp.Regexp // nil for a plain value
}

// NewConditions keeps pointers into when.
func NewConditions(when []exposure.Condition, patterns Patterns) (all Conditions) {
	for i := range when {
		c := condition{Condition: &when[i]}
		if c.IsPattern {
			c.pattern = patterns(c.Value)
		}
		all = append(all, c)
	}
	return all
}

func (c condition) matches(value string) bool {
	if c.pattern != nil {
		return c.pattern.MatchString(value)
	}
	return value == c.Value
}

// holds joins a header that is repeated, and takes the first of a query's values.
func (c condition) holds(request *Request) bool {
	switch c.Part {
	case exposure.InHeader:
		values := request.Header[c.Name]
		return len(values) > 0 && c.matches(strings.Join(values, ","))
	case exposure.InQuery:
		return request.Query.Has(c.Name) && c.matches(request.Query.Get(c.Name))
	default:
		return c.matches(request.Method)
	}
}

// mayHold takes any of a field's values, a method in either case, and HEAD for GET.
func (c condition) mayHold(request *Request) bool {
	switch c.Part {
	case exposure.InHeader:
		return c.holds(request) || slices.ContainsFunc(request.Header[c.Name], c.matches)
	case exposure.InQuery:
		return slices.ContainsFunc(request.Query[c.Name], c.matches)
	default:
		method := strings.ToUpper(request.Method)
		return c.matches(method) || method == http.MethodHead && c.matches(http.MethodGet)
	}
}

// Hold reports whether a request meets them all, as routing reads it.
func (all Conditions) Hold(request *Request) bool {
	return !slices.ContainsFunc(all, func(c condition) bool { return !c.holds(request) })
}

// MayHold reports whether it does so as some backend would read it.
func (all Conditions) MayHold(request *Request) bool {
	return !slices.ContainsFunc(all, func(c condition) bool { return !c.mayHold(request) })
}
