package manifest

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	annotationSnippet       = nginx + "configuration-snippet"
	annotationServerSnippet = nginx + "server-snippet"
	annotationAuthSnippet   = nginx + "auth-snippet"

	// maxHeaderChanges bounds those of one snippet or ConfigMap, since each request pays for them.
	maxHeaderChanges = 64
)

var snippetAnnotations = []string{annotationSnippet, annotationServerSnippet, annotationAuthSnippet}

var (
	// snippetToken is white space, a comment, a semicolon, or a word with or without quotes.
	snippetToken  = regexp.MustCompile(`(?s)^(?:\s+|#[^\n]*|;|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|(?:\$\{\w+\}|[^\s;{}"'])(?:\$\{\w+\}|[^\s;{}])*)`)
	unescape      = strings.NewReplacer(`\"`, `"`, `\'`, `'`, `\\`, `\`)
	directiveName = regexp.MustCompile(`^[a-z_]{1,40}$`)
)

// directivesOf returns the words of each. Its errors quote none of the text, which may hold a credential.
func directivesOf(snippet string) (directives [][]string, _ error) {
	var words []string
	for rest := snippet; rest != ""; {
		token := snippetToken.FindString(rest)
		rest = rest[len(token):]
		switch {
		case token == "":
			return append(directives, words), errors.New("it has a block, or a quotation that does not end")
		case token == ";":
			directives, words = append(directives, words), nil
		case token[0] == '"' || token[0] == '\'':
			words = append(words, unescape.Replace(token[1:len(token)-1]))
		case token[0] != '#' && strings.TrimSpace(token) != "":
			words = append(words, token)
		}
	}
	if words != nil {
		return append(directives, words), errors.New("its last directive has no semicolon")
	}
	return directives, nil
}

// parseSnippet reads one that has only directives which set or clear a header.
func parseSnippet(snippet string) (edits exposure.Edits, _ error) {
	const longest = 16 << 10
	if len(snippet) > longest {
		return edits, fmt.Errorf("it is past the limit of %d KiB", longest>>10)
	}
	directives, syntaxErr := directivesOf(snippet)
	for _, words := range directives {
		if len(words) == 0 {
			continue
		}
		if err := readDirective(&edits, words[0], words[1:]); err != nil {
			return edits, err
		}
	}
	if countChanges(edits.Request)+countChanges(edits.Answer) > maxHeaderChanges {
		return edits, fmt.Errorf("it changes more than %d headers", maxHeaderChanges)
	}
	return edits, syntaxErr
}

func countChanges(c exposure.HeaderChanges) int {
	return len(c.Remove) + len(c.Set) + len(c.Add) + len(c.AddIfWell)
}

func readDirective(edits *exposure.Edits, name string, args []string) error {
	hasOption := slices.ContainsFunc(args, func(arg string) bool { return strings.HasPrefix(arg, "-") })
	switch {
	case (name == "proxy_set_header" || name == "grpc_set_header") && len(args) == 2:
		return setRequestHeader(edits, args[0], args[1])
	case name == "add_header" && len(args) == 2:
		return addHeader(&edits.Answer.AddIfWell, args[0], args[1])
	case name == "add_header" && len(args) == 3 && args[2] == "always":
		return addHeader(&edits.Answer.Add, args[0], args[1])
	case (name == "proxy_hide_header" || name == "grpc_hide_header") && len(args) == 1:
		header := http.CanonicalHeaderKey(args[0]) // only the backend's is hidden
		edits.Answer.Remove = append(edits.Answer.Remove, header)
		return checkHeader(header, "")
	case !slices.Contains([]string{"more_set_headers", "more_clear_headers", "more_set_input_headers", "more_clear_input_headers"}, name):
		if !directiveName.MatchString(name) {
			return errors.New("it has a word that is no directive")
		}
		return fmt.Errorf("its directive %s does not just set or clear a header", name)
	case hasOption:
		return fmt.Errorf("its directive %s has an option", name)
	}
	for _, arg := range args {
		header, value, _ := strings.Cut(arg, ":")
		header, value = strings.TrimSpace(header), strings.TrimSpace(value)
		if strings.Contains(name, "clear") {
			value = ""
		}
		var err error
		if strings.Contains(name, "input") {
			err = setRequestHeader(edits, header, value)
		} else {
			err = setHeader(&edits.Answer, header, value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// setRequestHeader passes over the fields that frame a message. Snippets set those for WebSockets, which work without.
func setRequestHeader(edits *exposure.Edits, name, value string) (err error) {
	switch http.CanonicalHeaderKey(name) {
	case "Upgrade", "Connection", "Content-Length":
		return nil
	case "Host":
		edits.Host, err = parseHostTemplate(value)
		return err
	}
	return setHeader(&edits.Request, name, value)
}

func parseHostTemplate(text string) (exposure.Template, error) {
	host, err := exposure.ParseTemplate(text)
	if err == nil && !httpguts.ValidHostHeader(host.Sample()) {
		err = exposure.Mistakef("%.100q is not a host", text).Cure("write one such as app.internal:8080")
	}
	return host, err
}

// setHeader clears the header if the value is empty.
func setHeader(changes *exposure.HeaderChanges, name, value string) error {
	var one exposure.HeaderChanges
	err := addHeader(&one.Set, name, value)
	if value == "" {
		one = exposure.HeaderChanges{Remove: []string{http.CanonicalHeaderKey(name)}}
	}
	*changes = changes.Then(one)
	return err
}

func addHeader(to *[]exposure.Header, name, value string) error {
	template, err := exposure.ParseTemplate(strings.Join(strings.Fields(value), " "))
	if err != nil {
		return exposure.Mistakef("the value of %.40q has a variable that is not known", name).Cure("use those that docs/policy.md lists")
	} else if strings.Contains(name, "*") {
		return errors.New("it has a wildcard for a header's name")
	}
	*to = append(*to, exposure.Header{Name: http.CanonicalHeaderKey(name), Value: template})
	return checkHeader(name, template.Sample())
}

// vetSnippet reports whether one is understood whole. Any other may restrict access.
func (a annotations) vetSnippet(key, snippet string) bool {
	_, err := parseSnippet(snippet)
	if err != nil {
		why := exposure.ProblemFrom(a.origin(key), exposure.AccessControlNotEnforced, err)
		a.report(why.Origin, why.Reason, "the snippet may restrict access and is not enforced, so the object is not served: "+why.Message,
			"keep only directives that set or clear a header, and write the rest as other annotations or in the backend")
	}
	return err == nil
}

// snippet returns what one asks for, as far as vetSnippet lets it.
func (a annotations) snippet(key string) exposure.Edits {
	edits, err := parseSnippet(a.text(key))
	if err != nil {
		return exposure.Edits{}
	}
	return edits
}
