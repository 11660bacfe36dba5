package exposure

// AnyExitNode stands for the exit node that control suggests. No peer can have this name.
func AnyExitNode() Host { return Host{Name: "auto:any"} }
