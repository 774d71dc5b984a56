// The page's scripts are joined into one scope, so each may use the names that the others declare.
import { readFileSync, readdirSync } from "node:fs";

import js from "@eslint/js";
import globals from "globals";

const STATIC = "src/lt_modprof/reporters/html/static";
const FILES = [
  ...readdirSync(STATIC).flatMap((name) => (name.endsWith(".js") ? [`${STATIC}/${name}`] : [])),
  "src/lt_modprof/reporters/tensorboard/tab.js",
];
const TOP_LEVEL = /^(?:async )?(?:function|const|let|class) (\w+)/gm;
const FROM_ELSEWHERE = ["d3", "STYLE"]; // the vendored library, and the tab's route

const sources = new Map(FILES.map((file) => [file, readFileSync(file, "utf8")]));
const declaredIn = (source) => [...source.matchAll(TOP_LEVEL)].map((match) => match[1]);

export default FILES.map((file) => {
  const others = [...sources].filter(([name]) => name !== file).map(([, source]) => source);
  const shared = [...FROM_ELSEWHERE, ...others.flatMap(declaredIn)];
  const usedElsewhere = declaredIn(sources.get(file)).filter((name) =>
    others.some((source) => new RegExp(`\\b${name}\\b`).test(source)),
  );
  return {
    files: [file],
    languageOptions: {
      globals: { ...globals.browser, ...Object.fromEntries(shared.map((name) => [name, "readonly"])) },
    },
    rules: {
      ...js.configs.recommended.rules,
      "no-unused-vars": ["error", { varsIgnorePattern: `^(${usedElsewhere.join("|")})$` }],
      // Names from a trace must never be read as markup or code.
      "no-eval": "error",
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property })),
      ],
      eqeqeq: ["error", "always", { null: "ignore" }],
      "prefer-const": "error",
    },
  };
});
