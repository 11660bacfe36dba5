package files

import "strings"

// Suggest returns the cure for a field that is not one of known.
func Suggest(field string, known []string) string {
	const mostEdits, longest = 2, 64
	best, least := "", mostEdits+1
	for _, name := range known {
		if edits := distance(strings.ToLower(field[:min(len(field), longest)]), strings.ToLower(name)); edits < least {
			best, least = name, edits
		}
	}
	if best != "" {
		return "write " + best
	}
	return "check its spelling and its place, where these can stand: " + strings.Join(known, ", ")
}

// distance is Levenshtein's.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
