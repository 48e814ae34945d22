// On a phone, a chart that runs from left to right is drawn from top to bottom.
if (matchMedia("(max-width: 40em)").matches) {
  for (const source of document.querySelectorAll(".mermaid")) {
    source.textContent = source.textContent.replace(/^flowchart LR/, "flowchart TB");
  }
}

mermaid.initialize({ startOnLoad: false, theme: "neutral", look: "classic" });

mermaid.run().then(() => {
  // A diagram shrinks to fit, but only while its words can be read. After that it scrolls.
  for (const diagram of document.querySelectorAll(".mermaid svg")) {
    diagram.style.minWidth = `${0.55 * diagram.viewBox.baseVal.width}px`;
  }
});
