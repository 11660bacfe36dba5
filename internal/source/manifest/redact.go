package manifest

import "fmt"

// Format prints only the object's name, whatever the verb. Its Value may be a Secret.
func (o Object) Format(f fmt.State, _ rune) { fmt.Fprint(f, o.String()) }
